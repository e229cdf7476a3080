"""One prompt template over every row of a file, resumable after any interruption."""

from jackstay.client.batch.job import Job
from jackstay.client.batch.progress import Progress
from jackstay.client.batch.runner import run_batch
from jackstay.client.batch.template import PromptTemplate

__all__ = ["Job", "Progress", "PromptTemplate", "run_batch"]
