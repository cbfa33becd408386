"""The exceptions that rlkit raises. Each message names its cause."""


class RlkitError(Exception):
    """The base class of rlkit's exceptions, which the examples report without a traceback."""


class ConfigError(RlkitError, ValueError):
    """An invalid name, argument or flag."""


class ActionError(RlkitError, ValueError):
    """A batch of actions that is invalid for the environments. No environment was stepped."""


class RunFolderError(RlkitError):
    """A directory that is not a run, or a run that is locked, mismatched, corrupt or unwritable."""


class DivergedError(RlkitError, FloatingPointError):
    """A loss, parameter or policy output that is not finite."""
