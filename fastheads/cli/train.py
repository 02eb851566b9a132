"""Train a detector. With no data, it trains a small one on generated shapes."""

import argparse
from pathlib import Path
from typing import Any

from fastheads.inputs.errors import InputError
from fastheads.training.options import FIELDS, Options, parse_value, parse_yaml, read_file

# What may differ when a run is resumed: where its files and devices are, and how long it goes on.
RESUMABLE = {
    *("train", "val", "images", "val_images", "epochs", "lr", "batch_size", "precision"),
    *("accelerator", "devices", "nodes", "workers", "checkpoint_minutes", "compile"),
}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--config", help="a YAML file of these options, or a recipe's name; flags override it"
    )
    parser.add_argument(
        "--resume", type=Path, metavar="RUN", help="continue the run in this folder"
    )
    for name, option in FIELDS.items():
        if name == "model_options":
            continue
        flags = ["--" + name.replace("_", "-"), *(["--annotations"] if name == "train" else [])]
        default = "" if option.default is None else f"; default: {option.default}"
        action: Any = argparse.BooleanOptionalAction if option.metadata["kind"] is bool else "store"
        parser.add_argument(*flags, action=action, help=option.metadata["help"] + default)
    parser.add_argument(
        "--set",
        nargs="+",
        action="extend",
        default=[],
        metavar="NAME=VALUE",
        help="options of create_model",
    )


def run(arguments: argparse.Namespace) -> None:
    flags = {
        name: value for name in FIELDS if (value := getattr(arguments, name, None)) is not None
    }
    if arguments.set:
        flags["model_options"] = dict(map(_model_option, arguments.set))
    flags = {name: parse_value(name, value) for name, value in flags.items()}
    given = [{} if arguments.config is None else read_file(arguments.config), flags]
    options = _resumed(arguments.resume, given) if arguments.resume else _new(given)

    from fastheads.models import list_models
    from fastheads.training.loop import train

    if options.model not in list_models():
        raise InputError(
            f"there is no model {options.model!r}; the models are {', '.join(list_models())}"
        )
    train(options, resume=bool(arguments.resume))


def _model_option(text: str) -> tuple[str, Any]:
    import yaml

    name, equals, value = text.partition("=")
    if not equals:
        raise InputError(f"--set takes NAME=VALUE, got {text!r}")
    try:
        # A placement has braces.
        return name, value if value.startswith("{") else parse_yaml(value, f"--set {name}")
    except (yaml.YAMLError, ValueError, RecursionError):
        return name, value


def _new(given: list[dict[str, Any]]) -> Options:
    options, defaults = Options.of(*given), []
    if options.train is None:
        if options.val or options.images or options.val_images:
            raise InputError("--train must name the annotation file for these images")
        defaults.append(read_file("shapes"))
    if options.weights:
        from fastheads.training.setup import options_of_checkpoint

        chosen = any("model" in layer for layer in given)
        defaults.append(options_of_checkpoint(options.weights, options.model if chosen else None))
    return Options.of(*defaults, *given)


def _resumed(path: Path, given: list[dict[str, Any]]) -> Options:
    from fastheads.training.record import OPTIONS

    folder = path.parent if path.is_file() else path
    if not (folder / OPTIONS).is_file():
        raise InputError(f"{folder} is not the folder of a run: it has no {OPTIONS}")
    saved = read_file(folder / OPTIONS)
    before, after = Options.of(saved), Options.of(saved, *given)
    before_plain, after_plain = before.as_plain(), after.as_plain()
    for name in FIELDS.keys() - RESUMABLE - {"out"}:
        if before_plain[name] != after_plain[name]:
            raise InputError(
                f"a resumed run cannot change {name}; --weights starts a new one from its model"
            )
    after.out = folder
    return after
