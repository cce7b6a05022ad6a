"""TensorBoard, Weights & Biases and MLflow. They are fed on the driver, so none can hold up a worker."""
