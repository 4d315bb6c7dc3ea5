"""Other people's libraries, unedited, under `accelerate`."""
