"""The server's errors, with the status codes that TensorFlow Serving gives them."""

from typing import Literal

Code = Literal["INVALID_ARGUMENT", "FAILED_PRECONDITION", "NOT_FOUND", "RESOURCE_EXHAUSTED", "DATA_LOSS", "UNKNOWN"]


class ServingError(Exception):
    def __init__(self, message: str, code: Code = "INVALID_ARGUMENT") -> None:
        super().__init__(message)
        self.code = code

    @property
    def http_status(self) -> int:
        known = {"INVALID_ARGUMENT": 400, "FAILED_PRECONDITION": 400, "NOT_FOUND": 404, "RESOURCE_EXHAUSTED": 429}
        return known.get(self.code, 500)
