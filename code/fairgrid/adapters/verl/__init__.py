"""Any suite as a verl agent loop, and the credit methods as a verl advantage estimator.

`write_tasks` does not need verl. The modules `loop`, `estimator` and `workers` import it.
"""

from fairgrid.adapters.verl.tasks import write_tasks

__all__ = ["write_tasks"]
