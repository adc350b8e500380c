"""Errors that the user can correct. Any other exception is a bug."""

TRAIN_EXTRA_MESSAGE = (
    "needs the `train` extra, which has torch. From CountIHC's folder, run `make install-train`, or "
    "`pip install '.[train]'` in the environment that has CountIHC."
)


class InputError(ValueError):
    """An argument, a setting, a sheet or a label file is invalid."""


class NewerFormatError(InputError):
    """A file was written by a later release."""


class DamagedError(InputError):
    """A stored result is missing or corrupt."""


class SlideError(Exception):
    """One slide cannot be counted. Its row gets `status` and `reason`, and the other slides are still scored."""

    def __init__(self, status: str, reason: str) -> None:
        super().__init__(reason)
        self.status = status
        self.reason = reason
