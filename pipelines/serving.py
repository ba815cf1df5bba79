"""MLflow's scoring server on loopback, with size limits and an endpoint for plain file uploads."""

import socket
import tempfile
from pathlib import Path
from typing import Annotated, Any

import mlflow
import uvicorn
from fastapi import FastAPI, File, Form, HTTPException, Request, Response
from fastapi.middleware.trustedhost import TrustedHostMiddleware
from fastapi.responses import JSONResponse
from mlflow.pyfunc import scoring_server

from cmi.config.data import DepthEncoding
from cmi.data.images import encode_png
from cmi.errors import UserError
from cmi.model_folder import saliency_description
from pipelines import display
from pipelines.registry.packaging import pyfunc_options

MAX_REQUEST_BYTES = 64 << 20
_MaybeFile = Annotated[bytes | None, File()]


def build_app(model: Path) -> FastAPI:
    saliency_description(model)  # Says so if it is another kind.
    with tempfile.TemporaryDirectory() as folder, pyfunc_options(model) as options:
        mlflow.pyfunc.save_model(f"{folder}/model", **options | {"code_paths": None})
        loaded = mlflow.pyfunc.load_model(f"{folder}/model")
    predictor = loaded.unwrap_python_model().predictor
    app = scoring_server.init(loaded)

    @app.post("/predict")
    def predict(
        rgb: Annotated[bytes, File()],
        depth: _MaybeFile = None,
        left: _MaybeFile = None,
        depth_encoding: Annotated[DepthEncoding | None, Form()] = None,
    ) -> Response:
        try:
            return Response(
                encode_png(predictor.with_depth_encoding(depth_encoding).predict(rgb, depth, left)),
                media_type="image/png",
            )
        except UserError as error:
            raise HTTPException(400, str(error)) from None

    @app.middleware("http")
    async def check_headers(request: Request, call_next: Any) -> Response:
        headers = request.headers
        if request.method == "POST":
            if "transfer-encoding" in headers or "content-length" not in headers:
                return JSONResponse({"detail": "The request needs a Content-Length."}, 411)
            if int(headers["content-length"]) > MAX_REQUEST_BYTES:
                return JSONResponse(
                    {"detail": f"The request is over the limit of {MAX_REQUEST_BYTES >> 20} MB."}, 413
                )
            # MLflow would also parse CSV, which cannot hold images, and Parquet, which can expand hugely.
            if request.url.path == "/invocations" and not headers.get("content-type", "").startswith(
                "application/json"
            ):
                return JSONResponse({"detail": "The request's Content-Type must be application/json."}, 415)
        return await call_next(request)

    @app.exception_handler(RecursionError)
    def too_deep(request: Request, error: RecursionError) -> Response:
        return JSONResponse({"detail": "The request's JSON is nested too deeply."}, 400)

    # A web page must not reach the model by pointing its own host name at loopback.
    app.add_middleware(TrustedHostMiddleware, allowed_hosts=["127.0.0.1", "localhost"])
    return app


def serve(model: Path, port: int) -> None:
    with listen(port) as listener:
        app = build_app(model)
        display.note(f"Serving on http://127.0.0.1:{listener.getsockname()[1]}. Ctrl-C stops it.")
        uvicorn.Server(uvicorn.Config(app, log_level="warning")).run([listener])


def listen(port: int) -> socket.socket:
    try:
        return socket.create_server(("127.0.0.1", port))
    except OSError as error:
        raise UserError(f"Port {port} cannot be used ({error.strerror}). Give another with --port.") from None
