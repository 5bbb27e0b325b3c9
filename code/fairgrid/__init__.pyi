from .catalog.locate import load_suite as load_suite
from .credit.grading import grade_credit as grade_credit
from .demonstrations.dataset import load_demonstrations as load_demonstrations
from .dialogue.dialogue import Dialogue as Dialogue
from .dialogue.grammar import parse_action as parse_action
from .dialogue.prompt import Prompt as Prompt
from .dialogue.prompting import Prompting as Prompting
from .errors import FairgridError as FairgridError
from .hub.loading import load_dataset as load_dataset
from .oracle.array_policy import ArrayPolicy as ArrayPolicy
from .oracle.oracle import Oracle as Oracle
from .oracle.policies import StatePolicy as StatePolicy
from .play.anchors import anchor_key as anchor_key
from .play.env import make as make
from .play.vector import make_vec as make_vec
from .policies.batched import Batched as Batched
from .policies.endpoint import Endpoint as Endpoint
from .policies.local_model import LocalModel as LocalModel
from .probes.dataset import load_probes as load_probes
from .probes.run import run_probe as run_probe
from .reports.report import report_runs as report_runs
from .runs.run import IncompleteRunError as IncompleteRunError
from .runs.run import run_eval as run_eval
from .suite.build import build_suite as build_suite
from .trajectories.files import load_trajectories as load_trajectories
from .worlds.registry import restore_native as restore_native

__version__: str
