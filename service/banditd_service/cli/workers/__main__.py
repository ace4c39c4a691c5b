"""A worker's entry point."""

from banditd_service.__main__ import prepare_interpreter

if __name__ == "__main__":
    prepare_interpreter()
    from banditd_service.cli.workers.worker import main

    main()
