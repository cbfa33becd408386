"""Video files, the live viewer, and the images that they show."""
