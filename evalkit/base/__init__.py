"""What every layer needs: errors, argument checks, files and facts about the machine."""
