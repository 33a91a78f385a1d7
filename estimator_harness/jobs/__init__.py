"""The commands as functions: each joins the layers below into one whole job."""
