package main

import (
	"github.com/spf13/cobra"
	"github.com/spf13/pflag"
)

func init() { commands = append(commands, newCompletionCommand) }

func newCompletionCommand() *cobra.Command {
	return &cobra.Command{
		Use:   "completion bash|zsh|fish",
		Short: "Print the script that completes commands and flags in a shell",
		Long:  "Prints the script that completes commands and flags in a shell. The packages and `make install` install all three.",
		Example: "  source <(verbena completion bash)\n" +
			"  verbena completion fish > ~/.config/fish/completions/verbena.fish",
		Args: cobra.ExactArgs(1), ValidArgs: []string{"bash", "zsh", "fish"},
		RunE: func(command *cobra.Command, args []string) error {
			switch root, out := command.Root(), command.OutOrStdout(); args[0] {
			case "bash":
				return root.GenBashCompletionV2(out, true)
			case "zsh":
				return root.GenZshCompletion(out)
			case "fish":
				return root.GenFishCompletion(out, true)
			}
			return usagef("there is no completion for %q; choose from %s", args[0], either(command.ValidArgs))
		},
	}
}

// complete offers the values of a command's flags. Only those that take a file are offered files.
func complete(command *cobra.Command) {
	command.Flags().VisitAll(func(flag *pflag.Flag) {
		var choices []string
		directive := cobra.ShellCompDirectiveNoFileComp
		switch value, _ := pflag.UnquoteUsage(flag); value {
		case "", "file":
			return
		case "kind":
			choices = flag.Value.(*deviceValue).choices
		case "level":
			choices = []string{"debug", "info", "warn", "error"}
		case "rule":
			choices = []string{"drop:", "delay:", "corrupt:", "duplicate:", "reorder:", "fail:", "complete:", "limit:", "port-down:"}
			directive |= cobra.ShellCompDirectiveNoSpace
		}
		_ = command.RegisterFlagCompletionFunc(flag.Name, cobra.FixedCompletions(choices, directive)) // each flag is met once
	})
}
