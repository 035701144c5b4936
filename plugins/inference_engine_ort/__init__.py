"""Not inference_engine_onnxruntime: 0.1.0's example plugin installs, and uninstalls, that name."""
