#!/bin/bash
# sbatch train.sbatch MODEL --run_dir=FOLDER_OR_URL [--set=KEY=VALUE ...]
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=1
#SBATCH --requeue
#SBATCH --open-mode=append
# A minute before the time limit, the tasks get a signal on which they save and stop.
#SBATCH --signal=USR1@60

# A requeued job runs this line again, which resumes the run.
# Without --mpi=pmix, the tasks train on Horovod.
srun --mpi=pmix --kill-on-bad-exit estimator-harness train "$@" --set=workers=auto
