from estimator_harness.cli.main import run

if __name__ == "__main__":
    run()
