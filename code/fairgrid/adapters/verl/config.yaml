# Trains on fairgrid with verl 0.10.0:
#   python -m verl.trainer.main_ppo --config-dir DIR --config-name fairgrid actor_rollout_ref.model.path=MODEL
defaults:
  - ppo_trainer
  - _self_

data:
  train_files: ${task_directory}/train.parquet
  val_files: ${task_directory}/validation.parquet
  # verl keeps the pixel values of every turn of a batch in host memory.
  train_batch_size: 16
  val_batch_size: 128
  max_prompt_length: 4096  # of one turn, with its history and examples
  max_response_length: 512  # of one reply

actor_rollout_ref:
  model:
    path: ???
  actor:
    ppo_mini_batch_size: ${data.train_batch_size}  # times rollout.n, in turns
    shuffle: true  # so that a minibatch has turns of many episodes
  rollout:
    name: vllm
    n: 8
    tensor_model_parallel_size: 1
    agent:
      agent_loop_manager_class: fairgrid.adapters.verl.workers.Manager

algorithm:
  adv_estimator: fairgrid
  credit: ${credit}  # an estimator receives only this section

trainer:
  project_name: fairgrid
  experiment_name: default  # verl resumes from this experiment's last checkpoint
  default_local_dir: ${task_directory}/checkpoints/${.experiment_name}
  logger: [console]
  total_training_steps: 200
  total_epochs: ${.total_training_steps}
  test_freq: 10
  save_freq: 50
