"""`--diff`: whether a change has made validation fail, slower or worse. Profiles need no torch."""
