class InputError(Exception):
    """A fault in the arguments or the corpus. Its message is all that the user sees."""


class StoppedError(Exception):
    """A signal ended the work, which the same command resumes."""
