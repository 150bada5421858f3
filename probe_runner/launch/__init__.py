"""The parent process: it starts a job's command, supervises it, and reports when it has ended."""
