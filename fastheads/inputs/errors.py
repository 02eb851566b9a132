class InputError(Exception):
    """A file or option that cannot be used. The command line prints it without a traceback."""
