"""Training and testing from a config, on top of mmengine's runner."""
