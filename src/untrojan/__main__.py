from untrojan.cli.main import main

main()
