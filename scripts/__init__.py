"""Tools for maintainers: assets, screenshots and deployment."""
