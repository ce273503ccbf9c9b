"""Tells the user how training goes: the progress line, `metrics.jsonl`, TensorBoard, W&B and MLflow."""
