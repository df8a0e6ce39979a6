from shardfleet.cli.app import main

main()
