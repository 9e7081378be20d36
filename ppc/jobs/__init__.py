"""The jobs that the page and the CLI share. `runner.run_job` executes a request of any kind."""
