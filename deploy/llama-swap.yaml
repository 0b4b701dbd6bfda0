# /health answers 503 until the dense weights are loaded, and a download may come first.
healthCheckTimeout: 1800

models:
  big:
    cmd: hybrid-runtime serve --port ${PORT} --alias big -m /models/model.gguf
    proxy: http://127.0.0.1:${PORT}
