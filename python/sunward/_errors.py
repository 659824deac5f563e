class SunwardError(Exception):
    """`code` is one of the API's, or `bad_login` for a client file that cannot be used."""

    def __init__(self, code: str, message: str, retry_after: float = 0) -> None:
        super().__init__(code, message, retry_after)
        self.code, self.message, self.retry_after = code, message, retry_after

    def __str__(self) -> str:
        return self.message
