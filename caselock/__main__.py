from caselock.cli import main

main()
