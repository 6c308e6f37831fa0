from ptrt.cli.main import main

main()
