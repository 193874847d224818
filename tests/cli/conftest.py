from cli.fixtures import environment, public, served, spawn  # noqa: F401
