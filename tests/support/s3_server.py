"""moto's S3 server on loopback, which logs each request and fails those that it is told to.

It prints its port. In the given folder, `faults.json` lists [method, part of a path, fault, times].
"""

import json
import logging
import sys
import threading
from pathlib import Path

from moto.moto_server.werkzeug_app import create_backend_app
from werkzeug.serving import make_server
from werkzeug.wrappers import Request, Response

FOLDER = Path(sys.argv[1])
CODES = {400: "InvalidToken", 403: "AccessDenied", 500: "InternalError"}
s3, lock = create_backend_app("s3"), threading.Lock()


def fault_for(request):
    faults = json.loads((FOLDER / "faults.json").read_text())
    for entry in faults:
        if entry[0] in (request.method, "*") and entry[1] in request.path and entry[3]:
            entry[3] -= 1
            (FOLDER / "faults.json").write_text(json.dumps(faults))
            return entry[2]
    return None


def app(environ, start_response):
    request = Request(environ)
    with lock:  # So that a conditional write is one step, as it is on S3.
        fault = fault_for(request)
        if fault not in CODES:
            response = Response.from_app(s3, environ, buffered=True)
        if fault == "hide" and response.status_code == 404:  # As S3 does, unless one may list the bucket.
            fault = 403
        if fault in CODES:
            request.get_data()
            body = f"<Error><Code>{CODES[fault]}</Code><Message>{CODES[fault]}</Message></Error>"
            response = Response(body, fault)
        if fault == "garble":
            response.set_data(bytes(byte ^ 1 for byte in response.get_data()))
        with (FOLDER / "log").open("a") as log:
            print(request.method, request.path, response.status_code, len(response.get_data()), file=log)
    return response(environ, start_response)


logging.getLogger("werkzeug").setLevel(logging.ERROR)
server = make_server("127.0.0.1", 0, app, threaded=True)
print(server.port, flush=True)
threading.Thread(target=server.serve_forever, daemon=True).start()
sys.stdin.read()  # It ends with the process that started it.
