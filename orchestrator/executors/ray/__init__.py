"""All that imports Ray. Importing the package itself does not."""
