from distreplay.cli import main

main()
