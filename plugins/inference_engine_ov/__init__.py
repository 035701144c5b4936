"""Not inference_engine_openvino: the released example plugin installs, and uninstalls, that."""
