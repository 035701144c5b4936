"""Every error that the library raises. A message names the place, the cause and the way out."""


class InferenceEngineError(Exception):
    """The base of all our errors. No runtime's own exception reaches an app unwrapped."""


class ConfigError(InferenceEngineError):
    """The INI file, or an argument that stands for one of its settings, is wrong."""


class BackendUnavailableError(InferenceEngineError):
    """The plugin, runtime, driver or device that a route needs is not on this machine."""


class ModelError(InferenceEngineError):
    """The model cannot be read, or the chosen backend cannot run it correctly."""


class InputError(InferenceEngineError):
    """The tensors of one call do not fit the model. The session stays usable."""


class InferenceError(InferenceEngineError):
    """A run failed."""


class InferenceTimeoutError(InferenceError):
    """A run or a load went past its deadline, and was ended."""


class BackendCrashError(InferenceError):
    """The worker process that held the runtime died."""


class RouteGivenUpError(BackendCrashError):
    """A worker failed too often in a row, so no new one is started. The message has the history."""
