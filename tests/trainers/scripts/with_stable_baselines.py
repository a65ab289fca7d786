"""Stable-Baselines3's PPO with its `CheckpointCallback` and its CSV logger."""

import gymnasium
from stable_baselines3 import PPO
from stable_baselines3.common.callbacks import CheckpointCallback
from stable_baselines3.common.logger import configure

from tests.trainers.scripts.torch_weights import weights_of

STEPS = 16


def train(root, scores, saved, resume=None):
    class Saver(CheckpointCallback):
        def _on_step(self):
            super()._on_step()
            if self.n_calls % STEPS == 0:
                # `EvalCallback` writes its rows in this way.
                self.logger.record("eval/val_loss", scores[self.num_timesteps // STEPS - 1])
                self.logger.record("time/total_timesteps", self.num_timesteps)
                self.logger.dump(self.num_timesteps)
                saved(self.num_timesteps, weights_of(self.model.policy))
            return True

    environment = gymnasium.make("CartPole-v1")
    if resume:
        agent = PPO.load(resume, environment)
    else:
        agent = PPO(
            "MlpPolicy", environment, n_steps=STEPS, batch_size=STEPS, policy_kwargs={"net_arch": [8]}
        )
    # This writes progress.csv anew, also after a resume.
    agent.set_logger(configure(str(root), ["csv"]))
    began_with = weights_of(agent.policy)
    agent.learn(STEPS * len(scores) - agent.num_timesteps, Saver(STEPS, str(root)), reset_num_timesteps=False)
    return began_with


def load(path):
    return weights_of(PPO.load(path).policy)
