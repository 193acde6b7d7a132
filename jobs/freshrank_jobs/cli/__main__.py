from freshrank_jobs.cli.main import main

main()
