"""The one pipeline of a run, for trials and scripts: request, launch, resume, record and exit."""
