from banditd_service.cli.main import main

main()
