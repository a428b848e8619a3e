"""uvicorn's HTTP connection, which by itself would answer malformed HTTP in plain text."""

from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol

from sooner.server.errors import ApiError, to_json
from sooner.server.refusals import log_refusal


class Connection(HttpToolsProtocol):
    def send_400_response(self, msg: str) -> None:
        log_refusal("malformed HTTP", 400)
        if not (self.cycle and self.cycle.response_started and not self.cycle.response_complete):
            error = ApiError("the request is not valid HTTP/1.1; check its headers, and the URL's http or https")
            body = to_json(error.body())
            self.transport.write(
                b"HTTP/1.1 400 Bad Request\r\ncontent-type: application/json\r\nconnection: close\r\n"
                b"content-length: %d\r\n\r\n%b" % (len(body), body)
            )
        self.transport.close()
