from fluxsched.cli.main import main

main()
