"""All that imports MLflow. Only the driver uses it."""
