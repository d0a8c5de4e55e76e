from taskzoo.cli import main

main()
