"""The files to give to `locust -f`. Locust puts this folder on the path, so it holds no more."""
