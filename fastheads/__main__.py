from fastheads.cli import main

main()
