"""The options of a training run. Each is a flag, and a key of a YAML file."""

import contextlib
import dataclasses
import math
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from fastheads.inputs.errors import InputError

RECIPES = Path(__file__).parent / "recipes"
MAX_FILE_BYTES = 1 << 20
MAX_VALUES = 2000  # in a YAML text, with its aliases written out


def _option(
    default: Any, kind: type, help: str, least: float = 0, choices: tuple[str, ...] = ()
) -> Any:
    return field(
        default=default, metadata={"kind": kind, "help": help, "least": least, "choices": choices}
    )


@dataclass
class Options:
    train: Path | None = _option(
        None, Path, "annotation file, or its folder; without one, generated shapes"
    )
    val: Path | None = _option(None, Path, "annotation file to score after each epoch")
    val_fraction: float = _option(
        0.0, float, "without --val, hold out this share of the training images"
    )
    images: Path | None = _option(None, Path, "image folder; default: the annotation file's")
    val_images: Path | None = _option(None, Path, "the same for --val; default: --images")
    out: Path | None = _option(None, Path, "a new or empty folder; default: a new one under runs/")
    model: str = _option("faster_rcnn_codh", str, "one of fastheads.models.list_models()")
    backbone: str = _option("resnet50.tv_in1k", str, "a timm model")
    pretrained: bool = _option(
        True, bool, "download the backbone's weights; without, it all trains"
    )
    weights: Path | None = _option(
        None, Path, "start from this checkpoint's model, options and weights"
    )
    min_size: int = _option(800, int, "resize so that the short side is this", 1)
    max_size: int = _option(1333, int, "but the long side at most this", 1)
    black_level: float | None = _option(
        None, float, "black in grey images of over 8 bits; default: 0, or fitted with white", -1e12
    )
    white_level: float | None = _option(
        None, float, "white in those images; default: fitted to the training images", -1e12
    )
    epochs: int = _option(12, int, "passes over the training images", 1)
    batch_size: int = _option(2, int, "images on each device", 1)
    optimizer: str = _option(
        "sgd", str, "adamw learns faster in short runs", choices=("sgd", "adamw")
    )
    lr: float | None = _option(
        None, float, "default: 0.02 (one-stage 0.01) x total batch / 16; adamw 0.0002"
    )
    flip: bool = _option(True, bool, "mirror half of the images")
    precision: str = _option(
        "auto", str, "auto is mixed on a GPU", choices=("auto", "32", "16-mixed", "bf16-mixed")
    )
    compile: bool = _option(False, bool, "run the model as one graph; compiling takes minutes")
    accelerator: str = _option("auto", str, "where to train", choices=("auto", "cpu", "cuda"))
    devices: int | None = _option(
        None, int, "processes on each node; default: all GPUs, or torchrun's or srun's", 1
    )
    nodes: int | None = _option(None, int, "default: 1, or torchrun's or srun's", 1)
    workers: int | None = _option(
        None, int, "image readers for each device; default: 4 on a GPU, else 0"
    )
    seed: int = _option(0, int, "of the weights, the order and the sampling")
    checkpoint_minutes: float = _option(5.0, float, "between checkpoints within an epoch")
    model_options: dict[str, Any] = field(default_factory=dict)

    @staticmethod
    def of(*layers: dict[str, Any]) -> "Options":
        """Later layers override earlier ones."""
        values: dict[str, Any] = {}
        for layer in layers:
            values |= layer | {
                "model_options": values.get("model_options", {}) | layer.get("model_options", {})
            }
        options = Options(**values)
        if options.val_fraction >= 1:
            raise InputError(f"val_fraction must be below 1, got {options.val_fraction}")
        return options

    def as_plain(self) -> dict[str, Any]:
        values = dataclasses.asdict(self)
        return {
            key: str(value.resolve()) if isinstance(value, Path) else value
            for key, value in values.items()
        }


FIELDS = {option.name: option for option in dataclasses.fields(Options)}


def parse_value(name: str, value: Any) -> Any:
    """From a flag's text or a YAML value. YAML reads 1e-3 as text, and 32 as a number."""
    option = FIELDS[name]
    if name == "model_options":
        if not isinstance(value or {}, dict):
            raise InputError(f"model_options must map names to values, got {value!r}")
        return {str(key): _number_if_any(item) for key, item in (value or {}).items()}
    if value is None and option.default is None:
        return None
    kind, least, choices = (option.metadata[key] for key in ("kind", "least", "choices"))
    try:
        if (
            value in (None, "")
            or isinstance(value, (list, dict))
            or isinstance(value, bool) != (kind is bool)
        ):
            raise ValueError
        parsed = value if kind is bool else kind(str(value))
        if (choices and parsed not in choices) or (
            kind in (int, float) and not least <= parsed < 1e12
        ):
            raise ValueError
    except ValueError:
        kinds = {
            int: f"a whole number from {least}",
            float: f"a number from {least}" if least >= 0 else "a number",
            bool: "true or false",
        }
        wanted = " or ".join(choices) or kinds.get(kind, "text")
        raise InputError(f"{name} must be {wanted}, got {value!r}") from None
    return parsed.expanduser() if kind is Path else parsed


def _number_if_any(value: Any) -> Any:
    if isinstance(value, str):
        for kind in (int, float):
            with contextlib.suppress(ValueError):
                return kind(value)
    return None if value == "None" else value


def parse_yaml(text: str | bytes, source: object) -> Any:
    """Counts first, since a few lines of nested aliases can stand for billions of values."""
    import yaml

    total, opened = 0.0, []
    sizes: dict[str | None, float] = {}  # by anchor
    for event in yaml.parse(text, yaml.SafeLoader):
        if isinstance(event, yaml.AliasEvent):
            total += sizes.get(event.anchor, 1)
        elif isinstance(event, yaml.NodeEvent):
            total += 1
            if isinstance(event, yaml.CollectionStartEvent):
                opened.append((event.anchor, total))
                sizes[event.anchor] = math.inf  # until it ends, an alias to it would be endless
        elif isinstance(event, yaml.CollectionEndEvent):
            anchor, before = opened.pop()
            sizes[anchor] = total - before + 1
        if total > MAX_VALUES:
            raise InputError(
                f"{source} has over {MAX_VALUES:,} values with its aliases written out, which is "
                "too many for options"
            )
    return yaml.safe_load(text)


def read_file(source: str | Path) -> dict[str, Any]:
    """A YAML file, or a shipped recipe by name. Its relative paths start at the working folder."""
    import yaml

    recipes = {path.stem: path for path in sorted(RECIPES.glob("*.yaml"))}
    path = Path(source) if Path(source).is_file() else recipes.get(str(source))
    if path is None:
        raise InputError(
            f"{str(source)!r} is neither a file nor one of the recipes {', '.join(recipes)}"
        )
    if path.stat().st_size > MAX_FILE_BYTES:
        raise InputError(f"{path} is too large for a file of options")
    try:
        document = parse_yaml(path.read_bytes(), path)
    except (yaml.YAMLError, ValueError, RecursionError) as error:
        raise InputError(f"{path} is not valid YAML: {' '.join(str(error).split())}") from error
    if document in (None, {}):
        raise InputError(f"{path} is empty: it sets no options")
    if not isinstance(document, dict):
        raise InputError(f"{path} must map option names to values")
    values = {str(key).lower().replace("-", "_"): value for key, value in document.items()}
    if unknown := values.keys() - FIELDS.keys():
        raise InputError(
            f"{path} has the unknown option {min(unknown)!r}; the options are {', '.join(FIELDS)}"
        )
    return {name: parse_value(name, value) for name, value in values.items()}
