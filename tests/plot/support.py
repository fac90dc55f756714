def lines(ax):
    assert ax.get_xlabel()
    assert ax.get_ylabel()
    ax.figure.draw_without_rendering()
    return {line.get_label(): line.get_xydata() for line in ax.lines}
