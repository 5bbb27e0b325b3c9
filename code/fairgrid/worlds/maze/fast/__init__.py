"""Memory Maze without MuJoCo or OpenGL: compiled ball dynamics and a compiled ray caster."""
