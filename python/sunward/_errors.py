class SunwardError(Exception):
    """A failed request.

    `code` is one of the API's error codes, or `bad_login` if the client file cannot be used. `retry_after` is
    the number of seconds to wait before a retry.
    """

    def __init__(self, code: str, message: str, retry_after: float = 0) -> None:
        super().__init__(code, message, retry_after)
        self.code = code
        self.message = message
        self.retry_after = retry_after

    def __str__(self) -> str:
        return self.message
