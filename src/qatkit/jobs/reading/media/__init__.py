"""Reading folders of images or recordings."""
