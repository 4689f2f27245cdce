"""How a command leaves a script midway."""


class Finished(BaseException):
    """It is no `Exception`, so that the script's own handlers let it pass."""
