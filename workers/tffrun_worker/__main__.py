from tffrun_worker.command import main

main()
