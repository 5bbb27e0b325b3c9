from minigrid.envs import DoorKeyEnv


class KeyBonus(DoorKeyEnv):
    def __init__(self):
        super().__init__(size=5, max_steps=20)

    def reset(self, **options):
        self.paid = False
        return super().reset(**options)

    def step(self, action):
        observation, reward, terminated, truncated, info = super().step(action)
        if self.carrying and not self.paid:
            self.paid, reward = True, reward + 0.25
        return observation, reward - 0.01 - 0.005 * (action == 1), terminated, truncated, info
